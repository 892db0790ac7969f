"""The drop-in for torch's DataLoader. torch decides what each batch is; the engine makes it."""

OPERATION = "DataLoader"
