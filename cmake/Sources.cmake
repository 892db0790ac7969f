# forebay_sources(TARGET PATTERN...) adds the matching files, in any subfolder, to the target.
#
# They are compiled several at a time, since most of a file's cost is the standard headers: that
# builds twice as fast. So names in unnamed namespaces must differ across a target.
option(FOREBAY_UNITY "Compile several source files at a time" ON)

function(forebay_sources target)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${FOREBAY_UNITY} UNITY_BUILD_BATCH_SIZE 12)
endfunction()
