"""The private names that Keras 3 must have."""

from typing import Any

from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.requirements import Required

_OF_LAYERS = """
    _tracker _layers _metrics _seed_generators _trainable_variables _non_trainable_variables
    _trainable _dtype_policy _path _parent_path _build_shapes_dict _called _inbound_nodes
    _auto_config _supports_masking _input_spec _convert_input_args autocast
    supports_jit _allow_non_tensor_positional_args _call_context_args _call_has_context_arg
"""


def table(objects: Objects, functional: Any, variable: Any) -> list[Required]:
    keras, is_jax = objects.keras, objects.backend.name == "jax"
    layers, callbacks = keras.layers, keras.callbacks
    lookup = objects.private("layers.preprocessing.index_lookup").IndexLookup
    return [
        Required(variable, "_value _shape _dtype _path _autocast"),
        Required(objects.private("backend").Variable, later="_layout" if is_jax else ""),
        Required(layers.Layer, _OF_LAYERS, "_input_shape_arg"),
        Required(keras.Model, "compiled _loss_tracker", "_compile_config _symbolic_build"),
        Required(keras.Model, later="_jax_state _jax_state_synced" if is_jax else ""),
        Required(functional, "_nodes_by_depth", "_manual_input_spec"),
        Required(layers.MultiHeadAttention, "_dropout"),
        Required(layers.Flatten, "_channels_first"),
        Required(lookup, "input_vocabulary", "idf_weights_const"),
        Required(keras.metrics.Metric, "_tracker _variables _metrics"),
        Required(
            keras.optimizers.Optimizer,
            "_tracker _variables _trainable_variables _iterations _learning_rate",
            "_var_key _exclude_from_weight_decay _exclude_from_weight_decay_pattern",
        ),
        Required(callbacks.EarlyStopping, "wait stopped_epoch best_weights best"),
        Required(callbacks.EarlyStopping, later="best_epoch _set_monitor_op"),
        Required(callbacks.ReduceLROnPlateau, "wait cooldown_counter best"),
        Required(
            callbacks.ModelCheckpoint,
            "best _batches_seen_since_last_saving _last_batch_seen",
            "_current_epoch",
        ),
        Required(callbacks.TensorBoard, later="_global_train_batch _global_test_batch"),
        Required(callbacks.SwapEMAWeights, "_ema_weights_in_model"),
    ]
