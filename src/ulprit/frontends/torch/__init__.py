"""The PyTorch adapter: turns dispatched ops into Calls. All private hooks are in hooks.py."""
