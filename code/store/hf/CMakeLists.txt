# The program carries the modelling file that tscale exports need.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS modeling_tscale.py)
file(READ modeling_tscale.py digits HEX)
string(REGEX REPLACE "(..)" "'\\\\x\\1'," characters ${digits})
file(CONFIGURE OUTPUT modeling_tscale.c
    CONTENT "const char hf_modeling_tscale[] = {@characters@ 0};\n" @ONLY)
target_sources(octet_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/modeling_tscale.c)
