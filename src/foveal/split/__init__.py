"""Split-KV: the partition of the work, and the merge of its results."""
