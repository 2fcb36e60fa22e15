"""Command lines of the systems that `init --from` knows. Each one describes the run of our recipe for that system."""

import shlex

_ROLE = "actor_rollout_ref"
COMMANDS = {
    "verl": shlex.split(
        f"""python3 -m verl.trainer.main_ppo {_ROLE}.model.path=./policy
        data.train_files=geo3k/train.parquet "data.val_files=['geo3k/test.parquet']" data.shuffle=False
        data.max_prompt_length=1024 data.filter_overlong_prompts=True data.truncation=error
        data.max_response_length=2048 data.train_batch_size=512 {_ROLE}.actor.ppo_mini_batch_size=32
        trainer.total_training_steps=100 trainer.total_epochs=25 algorithm.adv_estimator=grpo {_ROLE}.rollout.n=5
        {_ROLE}.actor.use_kl_loss=True {_ROLE}.actor.kl_loss_coef=0.01 {_ROLE}.actor.ppo_micro_batch_size_per_gpu=2
        {_ROLE}.rollout.name=vllm {_ROLE}.rollout.tensor_model_parallel_size=4 {_ROLE}.rollout.ignore_eos=False
        +{_ROLE}.rollout.engine_kwargs.vllm.disable_mm_preprocessor_cache=True
        {_ROLE}.actor.fsdp_config.optimizer_offload=True trainer.n_gpus_per_node=8 trainer.logger=[console]"""
    ),
    "time-r1": shlex.split(
        """torchrun --nproc_per_node=2 --master_port 1234 main.py --model_name_or_path ./policy
        --train_data_path spans.json --reward_funcs iou_v2 format --per_device_train_batch_size 1 --temperature 1
        --num_train_epochs 5 --is_early_stopping true --save_strategy epoch --is_curriculum_learning true --bf16
        --fix_vit true --slide_window false --max_prompt_length 8192 --max_completion_length 200
        --deepspeed zero3_offload.json --output_dir out"""
    ),
    "align-anything": shlex.split(
        """deepspeed --num_gpus 8 --module align_anything.trainers.text_video_to_text.ppo
        --actor_model_name_or_path ./policy --reward_model_name_or_path ./scorer
        --reward_critic_model_name_or_path ./scorer --train_datasets ./clips --train_data_files pairs.json
        --train_template NExTQA_preference --ptx_datasets ./clips --ptx_data_files replies.json --save_interval 300"""
    ),
    "trl": shlex.split(
        """trl grpo --model_name_or_path ./policy --dataset_name sums.jsonl --num_processes 8
        --reward_funcs accuracy_reward think_format_reward"""
    ),
}
