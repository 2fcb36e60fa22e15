# The curriculum on a real model: filterloop compare benchmarks/reasoning_gym.yaml --arm none --seeds 4
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 2

data:
  train:
    - reasoning-gym:chain_sum@0-2:360
    - reasoning-gym:products@0-2:360
    - reasoning-gym:letter_counting@0-2:360
    - reasoning-gym:count_bits@0-2:360
  validation: 128
  test: 192

prompt:
  # So small a model cannot reason its way to an answer, so the reply begins inside the box.
  chat_template: |-
    {% for message in messages %}<|im_start|>{{ message.role }}
    {{ message.content }}<|im_end|>
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
    The answer is \boxed{{ "{" }}{% endif %}
  stop: ["}"]
  max_completion_tokens: 12

train:
  steps: 12
  prompts_per_step: 8
  learning_rate: 1e-5
