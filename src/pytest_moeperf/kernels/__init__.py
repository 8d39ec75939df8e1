"""What an adapter is built on, and how adapters are found and set up. The built-in ones are in `adapters`."""
