"""The transformers plugin: its config and quantizer, and the loading and saving behind them."""
