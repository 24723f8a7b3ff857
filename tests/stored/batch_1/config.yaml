model: checkpoint
dtype: float32
lora: ink=ink
