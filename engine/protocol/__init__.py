"""What a worker and the gateway both speak. Nothing here loads llama.cpp."""
