"""One configurable decoder, dense or mixture of experts, and its import from and export to Hugging Face."""
