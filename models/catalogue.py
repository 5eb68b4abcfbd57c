"""The models that the page lists."""

MODELS = [
    "Qwen/Qwen2-VL-7B-Instruct",
    "Qwen/Qwen2-VL-2B-Instruct",
    "Qwen/Qwen2-VL-72B-Instruct",
    "Salesforce/blip2-opt-2.7b",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
]
