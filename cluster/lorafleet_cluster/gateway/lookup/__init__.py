"""What a key may do and what a name stands for, remembered for when Redis is away."""
