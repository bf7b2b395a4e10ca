"""More processes on one host (`workers`), and more hosts (`ray`)."""
