"""What `tensorgate bench` and `tensorgate tune` are made of. Both load their subject with `load.py`."""
