"""The texts and chats that a model is calibrated or scored on. None of it needs torch."""
