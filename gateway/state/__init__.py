"""What replicas share: the prefix index and the ledger, in this process or in Redis."""
