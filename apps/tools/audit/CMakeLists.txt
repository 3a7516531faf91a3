wg_layer(audit)
