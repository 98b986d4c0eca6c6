# Builds llama-server's own code alone, against the libraries that llama-cpp-python has installed.
# So it has the very kernels of the engine, and compiles in a fifth of the time.
cmake_minimum_required(VERSION 3.18)
project(peer C CXX)
find_package(Threads REQUIRED)

set(PROJECT_SOURCE_DIR ${LLAMA_SOURCE})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include(${LLAMA_SOURCE}/cmake/license.cmake)
function(llama_add_compile_flags)  # which are only warnings and sanitizers
endfunction()

add_library(mtmd INTERFACE)
add_library(llama-common INTERFACE)
target_compile_definitions(llama-common INTERFACE LLAMA_SUBPROCESS)
foreach(folder common include ggml/include vendor tools/mtmd)
    target_include_directories(llama-common INTERFACE ${LLAMA_SOURCE}/${folder})
endforeach()
foreach(name llama-common mtmd llama ggml ggml-cpu ggml-base)
    find_library(path_of_${name} ${name} PATHS ${LLAMA_LIBRARIES} NO_DEFAULT_PATH REQUIRED)
    target_link_libraries(llama-common INTERFACE ${path_of_${name}})
endforeach()

foreach(folder vendor/hash vendor/cpp-httplib ui/apps/chat tools/server)
    add_subdirectory(${LLAMA_SOURCE}/${folder} ${folder})
endforeach()
# libllama-common has a copy of its own, which is laid out for OpenSSL.
target_sources(llama-server PRIVATE $<TARGET_OBJECTS:cpp-httplib>)
