wg_layer(run)
