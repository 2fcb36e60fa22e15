"""The sizes of a model that decide how much memory it needs."""

from pydantic import Field

from filterloop.records.stored import Document, Record


class VisionShape(Record):
    parameters: int
    """The parameters of the vision tower, without its merger."""
    layers: int
    width: int
    mlp_width: int
    patches_per_token: int


class ModelShape(Record):
    parameters: int
    layer_parameters: int
    """The parameters of the largest decoder layer."""
    other_parameters: int
    """The parameters outside the decoder layers: the embeddings, the output layer and the vision side."""
    output_parameters: int
    largest_tensor: int
    ties_embeddings: bool
    weight_bits: int | None = None
    """Only a quantized checkpoint has this."""
    lora_widths: dict[str, int]
    """The parameters that each rank of an adapter adds, by the last part of the adapted modules' names."""

    layers: int
    width: int
    query_width: int
    key_value_width: int
    """The numbers that one layer caches for one token."""
    mlp_width: int
    """With experts, this is the total width of those that one token goes through."""
    vocabulary: int
    context: int | None = None
    full_layers: int
    """The layers that attend to all earlier tokens."""
    sliding_layers: int = 0
    window: int = 0
    state_size: int = 0
    """The numbers that all recurrent layers keep for one sequence."""

    has_experts: bool
    has_dense_layers: bool
    """Whether the decoder layers are of Llama's kind, for which training has a backward pass of its own."""
    can_be_sharded: bool
    vision: VisionShape | None = None


class Shapes(Document):
    """Both tables are by model folder."""

    found: dict[str, ModelShape] = Field({})
    failures: dict[str, str] = Field({})
