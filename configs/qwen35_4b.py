"""The paper's 4B recipe on Qwen3.5-4B, which the paper didn't train. docs/models.md has the kernels to install."""

base = "qwen3_4b"
model = "Qwen/Qwen3.5-4B"
out_dir = "runs/qwen35_4b"
