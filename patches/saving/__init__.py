"""What `save_pretrained`, and other calls on a loaded model's state, need."""
