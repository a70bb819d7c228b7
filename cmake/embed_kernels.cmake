# Writes a source file that holds the text of the GPU kernels, which are compiled on first use.
function(packmul_embed_kernels output)
  set(root ${PROJECT_SOURCE_DIR}/src)
  file(GLOB paths CONFIGURE_DEPENDS RELATIVE ${root}
       ${root}/gpu/kernel/*.h ${root}/cuda/kernel/*.h ${root}/metal/kernel/*.h)
  # The CPU compiles these too.
  list(APPEND paths
       gpu/arguments.h tensor/planes.h format/constants.h format/narrow_floats.h
       encode/elements.h encode/mean.h encode/scale_rule.h encode/affine.cpp encode/bitsandbytes.cpp
       encode/brevitas.cpp encode/microscaling.cpp encode/symmetric.cpp
       packmul/kinds.h)

  set(text "#include \"gpu/embedded.h\"\n\n")
  string(APPEND text "std::string_view packmul::detail::gpu::embedded_file(std::string_view path) {\n")
  foreach(path IN LISTS paths)
    set(file ${root}/${path})
    if(path MATCHES "^packmul/")
      set(file ${PROJECT_SOURCE_DIR}/include/${path})
    endif()
    file(READ ${file} content)
    string(APPEND text "  if (path == \"${path}\") return R\"packmul(${content})packmul\";\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  endforeach()
  file(WRITE ${output}.new "${text}  return {};\n}\n")
  file(COPY_FILE ${output}.new ${output} ONLY_IF_DIFFERENT)
endfunction()
