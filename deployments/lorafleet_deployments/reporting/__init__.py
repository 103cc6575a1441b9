"""What a replica tells the gateways and the scaler: what it holds, and how busy it is."""
