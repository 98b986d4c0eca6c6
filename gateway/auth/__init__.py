"""Keys, their cache scopes and their quotas."""
