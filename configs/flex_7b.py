"""The paper's recipe for Flex-VL-7B: torchrun --nproc_per_node 8 train.py configs/flex_7b.py"""

model = "jongwooko/Flex-VL-7B"  # a judge made from Qwen2.5-VL-7B
train_data = "sjpark5800/PPJD_3k"
val_data = "sjpark5800/PPJD_3k"
out_dir = "runs/flex_7b"
benchmarks = ["mllm-judge"]

engine = "vllm"
prompts_per_step = 64
prompts_per_update = 16
group_size = 5
max_response_tokens = 24576

lr = 2.5e-7
kl_coef = 0.01
