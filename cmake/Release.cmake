# For a wheel that will be given to others: refuses a build that would leave JPEG to Pillow, and
# adds the notices of the other projects whose code the wheel will hold.
if(NOT FOREBAY_HAS_JPEG)
  message(FATAL_ERROR
    "A release needs libjpeg-turbo 2.0 or later, which was not found. Install Debian's "
    "libjpeg-dev, or run tools/build-jpeg and set JPEG_ROOT to its prefix.")
endif()

set(notices ${SKBUILD_METADATA_DIR}/licenses)

# Installs the files that match, which must be at least one.
function(forebay_add_notices project)
  file(GLOB files LIST_DIRECTORIES false ${ARGN})
  if(NOT files)
    list(JOIN ARGN "\n  " places)
    message(FATAL_ERROR "A release must carry the licence of ${project}. It is not at:\n  ${places}")
  endif()
  foreach(file IN LISTS files)
    file(REAL_PATH ${file} file)
    install(FILES ${file} DESTINATION ${notices}/${project})
  endforeach()
endfunction()

# Installs the comment at the top of a header, for projects that come with no other notice.
function(forebay_add_header_notice project header)
  file(READ ${header} text)
  string(FIND "${text}" "*/" end)
  string(SUBSTRING "${text}" 0 ${end} text)
  if(end EQUAL -1 OR NOT text MATCHES "Copyright")
    message(FATAL_ERROR "A release must carry the notice of ${project}. ${header} starts with none.")
  endif()
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${project}/NOTICE "${text}*/\n")
  forebay_add_notices(${project} ${CMAKE_CURRENT_BINARY_DIR}/${project}/NOTICE)
endfunction()

# As libjpeg-turbo itself, Fedora, Debian and Ubuntu install them.
set(share ${JPEG_INCLUDE_DIR}/../share)
forebay_add_notices(libjpeg-turbo
  ${share}/doc/libjpeg-turbo/LICENSE.md ${share}/doc/libjpeg-turbo/README.ijg
  ${share}/licenses/libjpeg-turbo/*
  ${share}/doc/libjpeg62-turbo/copyright ${share}/doc/libjpeg-turbo8/copyright)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/NOTICE
  "This software is based in part on the work of the Independent JPEG Group.\n")
forebay_add_notices(libjpeg-turbo ${CMAKE_CURRENT_BINARY_DIR}/NOTICE)

set(nanobind ${nanobind_DIR}/..)
forebay_add_notices(nanobind
  ${nanobind}/../nanobind-*.dist-info/licenses/LICENSE ${nanobind}/../nanobind-*.dist-info/LICENSE)
forebay_add_header_notice(robin-map ${nanobind}/ext/robin_map/include/tsl/robin_map.h)
forebay_add_header_notice(dlpack ${dlpack_header})
forebay_add_header_notice(nvtx ${FOREBAY_NVTX_INCLUDE_DIR}/nvtx3/nvToolsExt.h)
