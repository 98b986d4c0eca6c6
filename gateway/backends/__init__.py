"""The servers behind the gateway: our own workers, and the team's llama-servers."""
