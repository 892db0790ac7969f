"""Samplers, which say what each batch is made of."""
