"""What the tests share: tiny real models, and real servers to put them in."""
