# playpen's games, greedy against best-of-4 under a process reward model (PRM): filterloop evaluate
# Give the three paths and the PRM's separator. docs/evaluation.md says how to install clemcore.
# It is sized for one 80 GB GPU, which a PRM of the same size shares: filterloop check prm-eval --gpus 1x80
model: Qwen/Qwen2.5-7B-Instruct

# The same for all arms. playpen's script gives the guided side 2,048 tokens, and so confounds the comparison.
prompt:
  max_completion_tokens: 300

evaluate:
  arms:
    greedy: {}
    random: {strategy: random, n: 4, temperature: 0.7} # isolates what the PRM adds
    guided:
      strategy: best-of-n
      n: 4
      temperature: 0.7
      prm:
        model: ./prm
        separator: "\n\n"
  suites:
    clem:
      games:
        clembench: ./clembench
        python: ./clem-env/bin/python
        benchmark: "2.0"
        playpen_instances: hf://datasets/colab-potsdam/playpen-data/instances#validation
    static:
      games:
        clembench: ./clembench
        python: ./clem-env/bin/python
        benchmark: static_1.0
        playpen_instances: hf://datasets/colab-potsdam/playpen-data/instances-static#validation
