"""What PEFT adapters need."""
