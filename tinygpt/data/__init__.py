"""Sources -> passages -> tokenizer -> token store -> batches."""
