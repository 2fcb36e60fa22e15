# The smoke recipe, trained by stock GRPOTrainer with a loss that our trainer lacks.
# On GPUs, leave out the last line.
extends: smoke

train:
  outside:
    data: trl
    launch: per-process
    command: >
      {python} grpo_trainer.py --model_name_or_path {model} --pool {data} --output_dir {output}
      --loss_type sapo --seed {seed} --max_steps {steps}
      --learning_rate {train.learning_rate} --max_completion_length {prompt.max_completion_tokens}
      --num_generations {train.group_size} --per_device_train_batch_size {train.group_size}
      --gradient_accumulation_steps {train.prompts_per_step}
      --logging_steps 1 --save_steps 2 --save_total_limit 2 --report_to none
      --use_cpu --bf16 false
