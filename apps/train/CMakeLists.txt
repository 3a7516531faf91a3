wg_layer(train)
