"""A trained model as it leaves a study: one module, its folder, what that needs, and ONNX."""
