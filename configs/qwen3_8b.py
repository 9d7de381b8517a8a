"""The paper's recipe for Qwen3-VL-8B: torchrun --nproc_per_node 8 train.py configs/qwen3_8b.py"""

model = "Qwen/Qwen3-VL-8B-Thinking"
train_data = "sjpark5800/PPJD_3k"
val_data = "sjpark5800/PPJD_3k"
out_dir = "runs/qwen3_8b"
benchmarks = ["mllm-judge"]

engine = "vllm"
prompts_per_step = 64
prompts_per_update = 16
group_size = 5
max_response_tokens = 32768

lr = 7.5e-7
kl_coef = 0.01
