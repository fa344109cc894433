"""Let PEFT's and transformers' calls load and save a LoRA as a GGUF file, on quantized and dense models alike."""
