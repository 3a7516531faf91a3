wg_layer(nn FOLDERS families)
