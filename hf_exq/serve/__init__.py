"""OpenAI's API on the scheduler: the server behind `hf-exq serve`, and the files of `hf-exq generate --input`."""
