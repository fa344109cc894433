"""What `save_pretrained` needs."""
