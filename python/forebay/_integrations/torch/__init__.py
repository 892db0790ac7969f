"""The drop-in for torch's DataLoader. torch decides what each batch is; Forebay's feeds make it."""

OPERATION = "DataLoader"
