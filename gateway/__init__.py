"""The reverse proxy: one URL that sends each request to where its prefix is cached."""
