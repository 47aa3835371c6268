"""The torch modules that map encoded rows to embeddings and predictions."""
