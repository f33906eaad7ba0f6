"""The parts that prepare_model.py applies to a model, and the model that a run starts from."""
