"""The paper's recipe for Flex-VL-32B: torchrun --nproc_per_node 8 train.py configs/flex_32b.py"""

model = "Qwen/Qwen2.5-VL-32B-Instruct"
base_adapter = "sungnyun/Flex-VL-32B-LoRA"  # with this merged in, it is Flex-VL-32B
train_data = "sjpark5800/PPJD_3k"
val_data = "sjpark5800/PPJD_3k"
out_dir = "runs/flex_32b"
benchmarks = ["mllm-judge"]

engine = "vllm"
tensor_parallel = 4  # the weights alone would fill most of one GPU
prompts_per_step = 64
prompts_per_update = 16
group_size = 5
max_response_tokens = 24576

lora_rank = 32
lora_alpha = 32
lr = 7.5e-6
kl_coef = 0.01
