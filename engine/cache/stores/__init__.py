"""The block stores behind the KV pool."""
