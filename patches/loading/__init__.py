"""What `from_pretrained` needs."""
