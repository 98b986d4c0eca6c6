"""What operators see: a log line and a cause for each request, metrics, and the dashboard."""
