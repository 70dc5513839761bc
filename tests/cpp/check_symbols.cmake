# Fails if OBJECT, compiled for instruction set ISA, offers the linker a function from outside that
# set's namespace, or runs code when it is loaded.
execute_process(COMMAND ${NM} --defined-only ${OBJECT} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+|_GLOBAL__sub_I[^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "found no function in ${OBJECT}")
endif()
list(FILTER functions EXCLUDE REGEX "^ . _+Z+N6foveal3cpu[0-9]${ISA}")
if(functions)
  message(FATAL_ERROR "${ISA} code could run on any processor: ${functions}")
endif()
