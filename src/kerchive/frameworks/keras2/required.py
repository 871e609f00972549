"""The private names that Keras 2 must have."""

from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.requirements import Required

_OF_LAYERS = """
    _trainable_weights _non_trainable_weights _metrics _trainable _name _build_input_shape
    _callable_losses _saved_model_inputs_spec _auto_get_config _autocast _supports_masking
    _input_spec _stateful _dynamic
"""


def table(objects: Objects) -> list[Required]:
    keras, private = objects.keras, objects.private
    layers, optimizers, callbacks = keras.layers, keras.optimizers, keras.callbacks
    # TensorFlow 2.15 has no such arguments.
    has_context = hasattr(layers.Layer, "_register_call_context_args")
    return [
        Required(layers.Layer, _OF_LAYERS, "_batch_input_shape"),
        Required(layers.Layer, later="_call_context_args" if has_context else ""),
        Required(
            keras.Model,
            "_is_compiled _compiled_trainable_state _distribution_strategy",
            "_compile_config",
        ),
        Required(private("engine.functional").Functional, "", "_nodes_by_depth _manual_input_spec"),
        Required(private("engine.base_layer").BaseRandomLayer, "_random_generator"),
        Required(private("backend").RandomGenerator, "_rng_type _built", "_generator"),
        Required(layers.MultiHeadAttention, "_built_from_signature"),
        Required(layers.Bidirectional, later="_backward_layer_config"),
        Required(layers.Resizing, "_interpolation_method"),
        Required(layers.Flatten, "_channels_first"),
        Required(private("layers.convolutional.base_conv").Conv, "_is_causal _channels_first"),
        *(Required(cls, "_could_use_gpu_kernel") for cls in (layers.GRU, layers.LSTM)),
        Required(
            private("layers.preprocessing.index_lookup").IndexLookup,
            "input_vocabulary",
            "idf_weights_const",
        ),
        # Wrappers inherit from these two without running their constructors.
        Required(
            optimizers.Optimizer,
            later="_variables _iterations _index_dict _distribution_strategy "
            "_current_learning_rate _exclude_from_weight_decay _exclude_from_weight_decay_names",
        ),
        Required(
            optimizers.legacy.Optimizer, later="_slots _weights _hyper _hypers_created _iterations"
        ),
        Required(optimizers.Nadam, later="_u_product_counter"),
        Required(callbacks.EarlyStopping, later="wait stopped_epoch best_weights best_epoch best"),
        Required(callbacks.ReduceLROnPlateau, "wait cooldown_counter best"),
        Required(
            callbacks.ModelCheckpoint,
            "best epochs_since_last_save _batches_seen_since_last_saving _last_batch_seen",
            "_current_epoch",
        ),
        Required(callbacks.TensorBoard, later="_global_train_batch"),
    ]
