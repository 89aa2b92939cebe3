"""The indexer of DeepSeek's sparse attention: its logits, an exact top-k, and both together."""
