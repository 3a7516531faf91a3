wg_layer(check PART_OF CLI LIBRARIES wg::gloo)
