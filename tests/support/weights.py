"""Random weights under which a model's attention shows in its logits."""


def enliven(model):
    """Replaces the initial values that would hide a sink or an image, or make the softmax a max."""
    for label, x in model.named_parameters():
        if label.endswith("sinks"):
            x.data.normal_(1.0)
        elif label.endswith("mm_input_projection_weight"):
            x.data.normal_(0.0, 0.1)
        elif label.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            x.data.fill_(len(x) ** -0.5)  # its softmax scale is 1
